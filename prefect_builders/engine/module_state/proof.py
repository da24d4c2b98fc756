"""A worker's proof that what it has imported is what the run's process has.

`arrival.py` calls `prove_imports` once in each worker. If the program has set `config.RATE = 3` and
the worker's import gives 2, the worker takes the 3. If a function differs, the run stops.
"""

from __future__ import annotations

import importlib
import io
import pickle
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Set
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from prefect_builders.engine.module_state.parts import (
    Address,
    Inspector,
    Kind,
    ModulePart,
    Signature,
    assign,
    value_at,
)
from prefect_builders.errors import ConfigurationError, OtherFingerprint
from prefect_builders.incremental.plan import first_few
from prefect_builders.workers.new_process import in_new_process


@dataclass(frozen=True)
class Imports:
    """The user's modules that a worker imports, in order, and what it must find in them."""

    builder: str
    modules: list[str]
    parts: list[ModulePart]
    ignored: Set[str]


class Own(NamedTuple):
    """A worker's counterpart of a part."""

    part: ModulePart
    holder: Any
    signature: Signature


def refuse_differences(builder: str, labels: list[str]) -> None:
    """Stop the run if a worker has other code than the run, or other surroundings."""
    if not labels:
        return
    raise OtherFingerprint(
        f"a worker does not have the fingerprint with which this run of {builder} began, so it "
        f"wrote nothing more. It differs in: {first_few(labels)}. If files "
        "have changed since the builder was loaded, run it again in a new process. On a cluster, "
        "give every machine the same code, libraries and environment."
    )


def prove_imports(imports: Imports) -> None:
    """Import the modules, take on the run's values, and raise if anything still differs."""
    Proof(imports).carry_out()


class Proof:
    """Imports the user's modules, and compares each listed part with this process's own.

    Making one finds the parts that differ, which are *unsettled*. `carry_out` deals with them.
    """

    def __init__(self, imports: Imports) -> None:
        for name in imports.modules:
            importlib.import_module(name)
        self._imports = imports
        self._inspector = Inspector(imports.modules, imports.ignored)
        self.found = self._find_parts()
        """This process's own parts, as the import left them."""
        self._unsettled = {
            address: own
            for address, own in self.found.items()
            if own.signature != own.part.signature
        }
        self._uncopyable: list[ModulePart] = []

    def _find_parts(self) -> dict[Address, Own]:
        """Find this process's own version of each listed part.

        The search starts at the modules' variables. It goes on into the functions and classes that
        a part holds only if that part is the same on both sides.
        """
        parts = defaultdict[str | int, list[ModulePart]](list)
        for part in self._imports.parts:
            parts[part.address.holder].append(part)
        # A module that is not here was copied, with its values.
        holders: list[tuple[str | int, Any]] = [
            (name, sys.modules[name])
            for name in parts
            if isinstance(name, str) and name in sys.modules
        ]
        found = {}
        for number, holder in holders:  # the list grows meanwhile
            for part in parts.pop(number, ()):
                own = self._inspector.inspect(holder, part.address, bool(part.signature.counted))
                found[part.address] = Own(part, holder, own.signature)
                if own.signature == part.signature:
                    holders += zip(part.leads_to, own.code, strict=True)
        return found

    def carry_out(self) -> None:
        """Take on the run's values. Raise if code differs, or a needed value cannot be copied."""
        code = [own for address, own in self._unsettled.items() if not address.is_value]
        for address in [address for address in self._unsettled if address.is_value]:
            self._settle(address)
        # A class differs for as long as it lacks an attribute that the program gave it.
        changed = [own.part.label for own in code if self._now(own) != own.part.signature]
        refuse_differences(self._imports.builder, changed)
        if self._uncopyable:
            label = self._uncopyable[0].label
            raise ConfigurationError(
                f"the {label} was changed after its module was imported, and cannot "
                f"be copied to a worker process. Make that change in the connect() of "
                f"{self._imports.builder}, which every worker calls. If it decides no result, name "
                'it in untracked. Or give build_mode = "one process". If its file has changed '
                "since the builder was loaded, run it again in a new process."
            )

    def _now(self, own: Own) -> Signature:
        """Return a part's signature as it is now, after any values have been replaced."""
        counts = bool(own.part.signature.counted)
        return self._inspector.inspect(own.holder, own.part.address, counts).signature

    def _settle(self, address: Address) -> None:
        """Give a value that differs the run's content, unless it is meant to be this worker's."""
        own = self._unsettled.pop(address, None)
        if own is None:
            return
        part = own.part
        if part.is_client and not part.copy and own.signature.exact == part.signature.exact:
            return  # The client has the same settings, and differs only by having been used.
        if not part.is_assigned:
            other = self._in_another_import.get(address, own.signature)
            if other.counted != own.signature.counted:
                raise differs_between_loads(self._imports.builder, part.label)
            if other != own.signature:
                return  # Every import makes another value, so this worker keeps its own.
        if not (self._restore(own) or part.is_optional or self._is_merely_unused(own)):
            self._uncopyable.append(part)

    @cached_property
    def _in_another_import(self) -> dict[Address, Signature]:
        """The signatures that the parts have in one more new process.

        A value that differs even between two new processes was not changed by the program.
        """
        parts = [replace(part, copy=None) for part in self._imports.parts]
        return in_new_process(_signatures, replace(self._imports, parts=parts))

    def _restore(self, own: Own) -> bool:
        """Replace this process's value with a copy of the run's. Return whether that worked."""
        copy = own.part.copy
        address = own.part.address
        try:
            data = copy if copy is None or isinstance(copy, bytes) else copy.pickle()
            if data is None:
                return False
            value = _Unpickler(data, self._settled_variable).load()
            if value is value_at(own.holder, address):  # it was pickled by its name
                return False
            assign(own.holder, address, value)
        except ConfigurationError:
            raise
        except Exception:  # noqa: BLE001 - unpickling may raise anything
            return False
        return True

    def _settled_variable(self, module: str, name: str) -> Any:
        """Return a module's variable that a copy refers to, after settling that variable too."""
        self._settle(Address(module, Kind.ATTRIBUTE, name))
        return getattr(importlib.import_module(module), name)

    def _is_merely_unused(self, own: Own) -> bool:
        """Say whether a value lacks only what earlier runs have put into it, such as a client."""
        if not own.part.unused_digest:
            return False
        found = self._inspector.inspect(own.holder, own.part.address, counts=True)
        return found.signature.counted == own.part.unused_digest


def differs_between_loads(builder: str, label: str) -> ConfigurationError:
    """Return the error for a part such as "variable acme.rules.SEED"."""
    name = re.findall(r"\w+", label)[-1]
    return ConfigurationError(
        f"the {label} differs each time its file is loaded, so every run of {builder} would "
        "rebuild everything. Make it repeatable: seed it, sort it, or give it a fixed value. If it "
        f'decides no result, give untracked=["{name}"].'
    )


def _signatures(imports: Imports) -> dict[Address, Signature]:
    return {address: own.signature for address, own in Proof(imports).found.items()}


class _Unpickler(pickle.Unpickler):
    """Unpickles a copied value, in which the objects of other variables are only addresses."""

    def __init__(self, data: bytes, variable: Callable[[str, str], Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._variable = variable

    def persistent_load(self, address: Any) -> Any:
        return self._variable(*address)
