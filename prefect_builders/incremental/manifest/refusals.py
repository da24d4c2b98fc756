"""The messages with which `ownership.py` stops a run. Each names the remedies."""

OTHER_BUILDER = (
    "{target} holds documents of {others}, which {me} is not listed with. If {me} replaces "
    "{others}, run it with --take-over (take_over=True), and the documents that it does not build "
    "will be orphans. If they are meant to share the target, list them in one file or pipeline, "
    "or give each shares_target=True and run the older first. Nothing was changed."
)
OTHER_ENRICHER = (
    "{me} would write {target}, where {others} writes, and two enrichers cannot write one field. "
    "Give one of them another field. If {me} replaces {others}, run it with --take-over "
    "(take_over=True). Nothing was changed."
)
DEFAULT_NAME = (
    "{target} holds documents of a builder called {me} that had another query or source. If this "
    "is the same builder, run it with --take-over (take_over=True), and the documents that it no "
    "longer builds will be orphans. A builder with a name= of its own is not asked this. If it is "
    "a second builder, give it a name=, and list both in one file or pipeline, or give each "
    "shares_target=True. Nothing was changed."
)
TWINS = (
    "two builders called {me} build {target} from the same source and query, so each would replace "
    "the other's documents. Give each a name=. If this one replaces the other, run it with "
    "--take-over (take_over=True). Nothing was changed."
)
