"""`update` and `put` for the back ends that write BSON themselves."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from prefect_builders.errors import InvalidDocument
from prefect_builders.stores.base import Store
from prefect_builders.stores.documents.arguments import as_fields
from prefect_builders.stores.documents.encoding import Encoded, Refused
from prefect_builders.stores.documents.validation import Invalid

Row = tuple[Sequence[Any], bytes]
"""A document's values for the fields that it is matched on, and its BSON."""


class BSONStore(Store):
    """A store that takes encoded documents, so that each is encoded once."""

    safe_update = False

    @abstractmethod
    def _replace(self, fields: Sequence[str], rows: Sequence[Row]) -> dict[int, str]:
        """Replace or insert each row, and give the reasons for those refused, by position."""

    def update(self, docs: Any, key: str | Sequence[str] | None = None) -> None:
        """Replace or insert documents, matched on `key`: one field or several, or the store's.

        All are checked before any is written.
        """
        fields = as_fields(key or self.key)
        single = isinstance(docs, Mapping | str) or not isinstance(docs, Iterable)
        if single or hasattr(docs, "model_dump") or hasattr(docs, "as_dict"):
            docs = [docs]
        rows: dict[int, Row] = {}
        for position, doc in enumerate(docs):
            try:
                data, values = self._encode(doc, fields, validate=True)
            except InvalidDocument as error:
                message = f"{self.name}: cannot write document {position + 1}: {error}"
                lenient = isinstance(error, Invalid) and not getattr(self.validator, "strict", True)
                if not (lenient or self.safe_update):
                    raise InvalidDocument(message) from None
                self.logger.error(message)
            else:
                rows[position] = values, data
        if not rows:
            return
        if reasons := self._replace(fields, list(rows.values())):
            positions = list(rows)
            refused = Refused({positions[at]: reason for at, reason in reasons.items()})
            if not self.safe_update:
                raise refused
            self.logger.error("%s: %s", self.name, refused)

    def put(self, rows: Sequence[Encoded], *, new: bool = False) -> None:
        if not rows:
            return
        keyed = [((key,), data) for key, data in rows]
        if reasons := self._replace([self.key], keyed):
            raise Refused(reasons)
