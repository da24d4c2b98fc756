"""The documents that the contract tests write."""

from collections.abc import Iterable
from typing import Any

from prefect_builders.stores.documents.values import Document


class Samples:
    """Makes the tests' documents. Override `document` if your system holds only certain shapes."""

    def document(self, key_field: str, number: int, version: int = 0) -> Document:
        """Return a document whose key depends only on `number`, and its content on `version`."""
        return {key_field: f"key-{number}", "text": f'it\'s "{number}", é; version {version}'}

    def documents(self, key_field: str, count: int) -> list[Document]:
        """Return the first version of so many documents."""
        return [self.document(key_field, number) for number in range(count)]


def assert_holds(found: Iterable[Document], expected: list[Document], key_field: str) -> None:
    """Assert that each expected document is found once, and no other. More fields do no harm."""
    documents = list(found)
    by_key: dict[Any, Document] = {document[key_field]: document for document in documents}
    assert len(by_key) == len(documents), f"a key comes twice in {documents}"
    expected_keys = {document[key_field] for document in expected}
    assert set(by_key) == expected_keys, f"the keys are {set(by_key)}, not {expected_keys}"
    for wanted in expected:
        actual = by_key[wanted[key_field]]
        assert {name: actual.get(name) for name in wanted} == wanted, f"{actual} is not {wanted}"
