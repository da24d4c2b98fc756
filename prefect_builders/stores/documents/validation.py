"""Checking a document against a store's validator."""

from typing import Any

from prefect_builders.errors import InvalidDocument, StoreConfigurationError
from prefect_builders.stores.documents.values import Document


class Invalid(InvalidDocument):
    """A store's validator rejected a document."""


def check_validator(validator: Any) -> None:
    is_model = isinstance(validator, type) and hasattr(validator, "model_validate")
    if not (validator is None or is_model or hasattr(validator, "is_valid")):
        raise StoreConfigurationError(
            "validator must be a pydantic model class, or an object with is_valid and "
            f"validation_errors, not {type(validator).__name__}"
        )


def validate(validator: Any, doc: Document) -> None:
    """Raise `Invalid` if the validator rejects `doc`. It is not shown the reserved `_build`."""
    doc = {name: value for name, value in doc.items() if name != "_build"}
    if not isinstance(validator, type):
        if not validator.is_valid(doc):
            problems = "; ".join(map(str, validator.validation_errors(doc)))
            raise Invalid(f"the validator rejects it: {problems}")
        return
    from pydantic import ValidationError

    try:
        validator.model_validate(doc)  # type: ignore[attr-defined]
    except ValidationError as error:
        problems = "; ".join(f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
        raise Invalid(f"it is not a valid {validator.__name__}: {problems}") from None
