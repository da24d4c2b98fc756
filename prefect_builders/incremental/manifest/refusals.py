"""What a run says when a builder could be one of its target's others. Each names the remedies."""

SAME_NAME = (
    "{target} holds documents of a builder called {me} that had another query or source. If this "
    "is a second builder, give it a name= of its own, or list both in one file. If it is the same "
    "one, run it with --take-over (take_over=True), and what it no longer builds will be orphans. "
    "A builder with a name= is never asked this. Nothing was changed."
)
RENAMED = (
    "{target} holds documents that {other} built from the same source documents as {me} "
    "reads. If {me} replaces that builder, run it with --take-over (take_over=True). If both "
    "are meant to write there, give each a name=, list both in one file, and run the older one "
    "first. Nothing was changed."
)
DROPPED = (
    "{target} holds documents of {other}, which {file} no longer has. If {me} is the replacement, "
    "run it with --take-over (take_over=True), and the documents that it does not build will be "
    "orphans. If they are to stay, list the old and the new in one file for one run. Nothing was "
    "changed."
)
UNNAMED = (
    "{target} holds documents that {other} built from the same source as {me} reads. If this is a "
    "second builder, give it a name=, or list both in one file. If it is a replacement, run it "
    "with --take-over (take_over=True), and the documents that it does not build will be orphans. "
    "Nothing was changed."
)
ELSEWHERE = (
    "{target} holds documents of a builder called {me} that {home} made, with other code or "
    "parameters. If this is a second builder, give each a name=, and run the older one first. If "
    "it is the same one, run it with --take-over (take_over=True). Nothing was changed."
)
TWINS = (
    "two builders called {me} build {target} from the same source and query, so each would replace "
    "the other's documents. Give each a name=. If this one replaces the other, run it with "
    "--take-over (take_over=True). Nothing was changed."
)
SEVERAL = (
    "{target} holds documents of {count} other builders ({other}), and {me} could be any of them. "
    "Change one builder at a time: list it in one file with the others, each with the name and "
    "the query that it last had. Nothing was changed."
)
