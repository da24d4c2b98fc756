"""Checking a document against a store's validator."""

from collections.abc import Mapping, Sequence
from typing import Any

from prefect_builders.errors import InvalidDocument, StoreConfigurationError
from prefect_builders.stores.documents.values import Document

_ADDED_BY_TEMPLATES = ("_id", "_bt", "_process_time")


class Invalid(InvalidDocument):
    """A store's validator rejected a document."""


def check_validator(validator: Any) -> None:
    """Refuse an object that cannot serve as a store's validator."""
    is_model = isinstance(validator, type) and hasattr(validator, "model_validate")
    if not (validator is None or is_model or hasattr(validator, "is_valid")):
        raise StoreConfigurationError(
            "validator must be a pydantic model class, or an object with is_valid and "
            f"validation_errors, not {type(validator).__name__}"
        )


def validate(validator: Any, doc: Document, store_fields: Sequence[str] = ()) -> None:
    """Raise `Invalid` if the validator rejects the user's fields of `doc`.

    A validator may ask for the fields that a template adds, but need not allow for them. They
    include `store_fields`: the store's key and its `last_updated_field`. It never sees `_build`.
    """
    added = _added_fields(doc, store_fields)
    doc = _without(doc, {"_build"})
    if isinstance(validator, type):
        _validate_with_model(validator, doc, added)
    elif not validator.is_valid(doc):
        users_fields = _without(doc, added)
        if not (added and validator.is_valid(users_fields)):
            problems = "; ".join(map(str, validator.validation_errors(doc)))
            raise Invalid(f"the validator rejects it: {problems}")


def _added_fields(doc: Document, store_fields: Sequence[str]) -> set[str]:
    """Return the names that a template gave the document, if one built it."""
    if "_build" not in doc and "_bt" not in doc:
        return set()
    added = {*_ADDED_BY_TEMPLATES, *store_fields}
    if doc.get("state") == "successful":  # any other value is the function's own
        added.add("state")
    return added


def _without(doc: Document, names: set[str]) -> Document:
    return {name: value for name, value in doc.items() if name not in names}


def _names_read_by(model: Any) -> set[Any]:
    """Return the names of a model's fields, with the first part of each of their aliases."""
    names = set(model.model_fields)
    for field in model.model_fields.values():
        alias = field.validation_alias
        for choice in getattr(alias, "choices", [alias]):
            names.add(getattr(choice, "path", [choice])[0])
    return names


def _validate_with_model(model: Any, doc: Document, added: set[str]) -> None:
    from pydantic import ValidationError

    if added and getattr(model, "model_config", {}).get("extra") == "forbid":
        doc = _without(doc, added - _names_read_by(model))
    try:
        model.model_validate(doc)
    except ValidationError as error:
        problems = "; ".join(_described(each) for each in error.errors())
        raise Invalid(f"it is not a valid {model.__name__}: {problems}") from None


def _described(problem: Mapping[str, Any]) -> str:
    """Return one of pydantic's errors as the field's path and the message."""
    path = ".".join(map(str, problem["loc"]))
    return f"{path}: {problem['msg']}"
