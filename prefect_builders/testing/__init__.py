"""Contract tests for your own source, sink or store. Subclass one in a pytest file."""

import pytest

# pytest explains a failed `assert` only in the modules that it has been told about.
pytest.register_assert_rewrite(f"{__name__}.source", f"{__name__}.sink", f"{__name__}.store")

from prefect_builders.testing.sink import SinkContract  # noqa: E402
from prefect_builders.testing.source import SourceContract  # noqa: E402
from prefect_builders.testing.store import StoreContract  # noqa: E402

__all__ = ["SinkContract", "SourceContract", "StoreContract"]
