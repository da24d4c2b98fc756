"""One target document for each group of source documents."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Unpack, cast

from prefect_builders.builders.settings import GroupSettings, TemplateSettings
from prefect_builders.builders.templates.given_function import GivenFunction
from prefect_builders.builders.templates.template import Template
from prefect_builders.engine.definition import TemplateDefinition
from prefect_builders.engine.options import Options
from prefect_builders.engine.shapes.group import GroupShape
from prefect_builders.engine.template.planning import planned
from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental.definition import Definition
from prefect_builders.incremental.lineages.groups import ManyToOne
from prefect_builders.incremental.lineages.lineage import Lineage
from prefect_builders.incremental.lineages.source import SourceView
from prefect_builders.incremental.lineages.with_lookups import with_lookups
from prefect_builders.incremental.moving_query import Query
from prefect_builders.stores import Store, as_store
from prefect_builders.stores.documents.paths import get_path
from prefect_builders.stores.documents.values import Document
from prefect_builders.stores.seams import BaseSink, Source


class GroupBuilder(Template):
    """Applies `unary_function` to each group of source documents, which come in key order.

    Parameters
    ----------
    source, target : Store
        A target document gets the grouping values, the members' keys under the plural of the
        source's key, and their newest `last_updated`.
    grouping_properties : list of str
        The fields, dotted or not, whose values the members share. Missing is the same as null.
    grouping_keys : list of str
        Another name for `grouping_properties`.
    query, projection, timeout, store_process_time, retry_failed, delete_orphans, **kwargs
        As for every `Template`.
    """

    def __init__(
        self,
        source: Source,
        target: BaseSink,
        grouping_properties: Sequence[str] | None = None,
        query: Query = None,
        projection: list[str] | None = None,
        timeout: float = 0,
        store_process_time: bool = True,
        retry_failed: bool = True,
        delete_orphans: bool | None = None,
        grouping_keys: Sequence[str] | None = None,
        **kwargs: Unpack[TemplateSettings],
    ) -> None:
        properties = grouping_properties or grouping_keys
        if not properties or (grouping_properties and grouping_keys):
            raise ConfigurationError(
                'give one of grouping_properties and grouping_keys, such as ["type"].'
            )
        for method in ("get_ids_to_process", "get_groups_from_keys"):
            if getattr(type(self), method) is not getattr(GroupBuilder, method):
                raise ConfigurationError(
                    f"{type(self).__name__} overrides {method}, which a run would not call: it "
                    "works out the stale groups itself. Choose the documents with query=."
                )
        self.source = cast(Store, source)
        self.grouping_properties = _field_names(properties)
        self.grouping_keys = self.grouping_properties
        super().__init__(
            [source],
            target,
            query=query,
            projection=projection,
            delete_orphans=delete_orphans,
            timeout=timeout,
            store_process_time=store_process_time,
            retry_failed=retry_failed,
            **kwargs,
        )

    @classmethod
    def from_function(
        cls,
        function: Callable[..., Any],
        source: Source,
        target: BaseSink,
        grouping_properties: Sequence[str],
        **kwargs: Unpack[GroupSettings],
    ) -> GroupBuilder:
        """Return a builder that applies `function` to each group. The keywords are the class's."""
        return GroupFunctionBuilder(function, source, target, grouping_properties, **kwargs)

    def build_definition(self, common: Definition) -> TemplateDefinition:
        definition = super().build_definition(common)
        return replace(definition, grouping_properties=tuple(self.grouping_properties))

    def build_settings(self) -> Document:
        return super().build_settings() | {"grouping properties": self.grouping_properties}

    def build_lineage(self) -> Lineage:
        projection = self.projection and [*self.projection, *self.grouping_properties]
        source = SourceView(
            self.source,
            self.query,
            projection,
            self.compare_content,
            ignores_date=self.ignore_last_updated,
        )
        groups = ManyToOne(source, self.grouping_properties, self.target.key)
        return with_lookups(groups, self.build_lookups())

    def build_shape(self) -> GroupShape:
        return GroupShape(
            source=as_store(self.source),
            properties=tuple(self.grouping_properties),
            target=as_store(self.target),
            store_process_time=self.store_process_time,
            expires=self.expires,
        )

    def get_ids_to_process(self) -> list[Any]:
        """Return the source keys of the stale groups' members, as in maggma."""
        with planned(self.build_described(), Options()) as plan:
            return [key for _, _, members in plan.findings.work for key in members]

    def get_groups_from_keys(self, keys: Iterable[Any]) -> set[tuple[Any, ...]]:
        """Return the grouping values of these source documents, as in maggma."""
        found = as_store(self.source).fetch(list(keys), None, self.grouping_properties)
        return {tuple(get_path(doc, p) for p in self.grouping_properties) for doc, _ in found}


class GroupFunctionBuilder(GivenFunction, GroupBuilder):
    """The builder that `GroupBuilder.from_function` returns."""

    def __init__(
        self,
        function: Callable[..., Any],
        source: Source,
        target: BaseSink,
        grouping_properties: Sequence[str],
        **kwargs: Unpack[GroupSettings],
    ) -> None:
        self.build_take_function(function)
        super().__init__(source, target, grouping_properties, **kwargs)


def _field_names(properties: object) -> list[str]:
    """Return the distinct names of the grouping properties. One name may stand alone."""
    given = [properties]
    if isinstance(properties, Iterable) and not isinstance(properties, str):
        given = list(properties)
    names = []
    for name in given:
        if not isinstance(name, str):
            raise ConfigurationError(
                f"a grouping property is the name of a field, not {name!r}. To group by a "
                "computed value, store it with a MapBuilder first, or use a MapReduceBuilder."
            )
        if name not in names:
            names.append(name)
    return names
