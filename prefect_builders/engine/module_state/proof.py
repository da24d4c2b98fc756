"""A worker's check that the user's modules, as it imports them, match those of the run's process.

The run's process sends a list of *parts*: the variables, attributes, functions and classes that the
builder reaches. Each part has a *signature*, which is a pair of digests. The `counted` digest
covers what the builder's fingerprint covers. The `exact` digest also covers secrets, untracked
attributes and the addresses of stores. A part's *holder* is the module, class or function that has
the part.

The worker imports the modules, computes its own signatures and compares them with the list. This
check is called the *proof*. If the program has set `config.RATE = 3` and the worker's import gives
2, the worker sets its own `config.RATE` to 3. If a function's code differs, the run stops.

`arrival.py` calls `prove_imports` once in each worker.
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
    """The user's modules that a worker must import, and the parts that it must find in them.

    Attributes
    ----------
    builder : str
        The builder's name, for error messages.
    modules : list of str
        The names of the modules, in the order in which to import them.
    parts : list of ModulePart
        The parts, as the run's process has them.
    ignored : set of str
        The names of the attributes that the `counted` digest leaves out of objects.
    """

    builder: str
    modules: list[str]
    parts: list[ModulePart]
    ignored: Set[str]


class Own(NamedTuple):
    """The worker's own version of one listed part.

    `part` is the run's description of the part. `holder` is the worker's module, class or function
    that has the part, and `signature` is what the worker computed before replacing any value.
    """

    part: ModulePart
    holder: Any
    signature: Signature


def refuse_differences(builder: str, labels: list[str]) -> None:
    """Raise `OtherFingerprint` unless `labels` is empty.

    Each label names a difference between the worker and the run, such as "version of numpy".
    """
    if not labels:
        return
    raise OtherFingerprint(
        f"a worker does not have the fingerprint with which this run of {builder} began, so it "
        f"wrote nothing more. It differs in: {first_few(labels)}. If files "
        "have changed since the builder was loaded, run it again in a new process. On a cluster, "
        "give every machine the same code, libraries and environment."
    )


def prove_imports(imports: Imports) -> None:
    """Import the modules, copy in the run's values, and raise if a difference is not allowed."""
    Proof(imports).carry_out()


class Proof:
    """Imports the user's modules, and compares each listed part with this process's version.

    The constructor does the imports and finds the parts that differ, which are called *unsettled*.
    `carry_out` then *settles* each value, by replacing it with the run's or deciding to keep it.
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
        """Find this process's version of each listed part, and compute its signature.

        The search starts at the variables of the modules, which can be found by name. Functions and
        classes are known only by the numbers that the run's process gave them. A part's `leads_to`
        lists the numbers of those that the part holds. If the part has the same signature here, it
        holds them in the same order, so each number can be paired with this process's object, and
        that object is searched in turn. The search does not go on through a part that differs.
        """
        parts = defaultdict[str | int, list[ModulePart]](list)
        for part in self._imports.parts:
            parts[part.address.holder].append(part)
        # A module that is not in `sys.modules` came by pickle, with the run's values in it.
        holders: list[tuple[str | int, Any]] = [
            (name, sys.modules[name])
            for name in parts
            if isinstance(name, str) and name in sys.modules
        ]
        found = {}
        for number, holder in holders:  # The loop appends to `holders`.
            for part in parts.pop(number, ()):
                own = self._inspector.inspect(holder, part.address, bool(part.signature.counted))
                found[part.address] = Own(part, holder, own.signature)
                if own.signature == part.signature:
                    holders += zip(part.leads_to, own.code, strict=True)
        return found

    def carry_out(self) -> None:
        """Settle the values that differ, and then compare again the code that differed.

        Raise `OtherFingerprint` if code still differs. Raise `ConfigurationError` if the worker
        needs one of the run's values and cannot be given a copy.
        """
        code = [own for address, own in self._unsettled.items() if not address.is_value]
        for address in [address for address in self._unsettled if address.is_value]:
            self._settle(address)
        # Code is compared again because settling a value can remove a difference. For example, a
        # class differs until it gets a method that the program added to it after the import.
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
        """Replace a value that differs with the run's, unless the worker should keep its own.

        Do nothing if the value does not differ, or has been settled already. If the worker needs
        the run's value and cannot get a copy, add the part to `_uncopyable`.
        """
        own = self._unsettled.pop(address, None)
        if own is None:
            return
        part = own.part
        if part.is_client and not part.copy and own.signature.exact == part.signature.exact:
            return  # The client has the same settings, and differs only by having been used.
        if not part.is_assigned:
            # No statement was seen to change this value, so the import may cause the difference.
            other = self._in_another_import.get(address, own.signature)
            if other.counted != own.signature.counted:
                raise differs_between_loads(self._imports.builder, part.label)
            if other != own.signature:
                return  # Every import makes another value, so this worker keeps its own.
        if not (self._restore(own) or part.is_optional or self._is_merely_unused(own)):
            self._uncopyable.append(part)

    @cached_property
    def _in_another_import(self) -> dict[Address, Signature]:
        """The signature of each part in a further new process, which is started on first use.

        If this worker and that process disagree, the import itself makes another value each time,
        as `SCRATCH = tempfile.mkdtemp()` does.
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
            if value is value_at(own.holder, address):  # Pickle sent only a name, not a copy.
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
        """Say whether the worker's value equals the run's value as it was before any run used it.

        For example, an earlier run in the run's process may have put a client into `CLIENTS = {}`.
        The client cannot be copied, but the worker's empty dictionary will do.
        """
        if not own.part.unused_digest:
            return False
        found = self._inspector.inspect(own.holder, own.part.address, counts=True)
        return found.signature.counted == own.part.unused_digest


def differs_between_loads(builder: str, label: str) -> ConfigurationError:
    """Return the error for a value in the fingerprint that is different after every import.

    `label` names the value, as in "variable acme.rules.SEED".
    """
    name = re.findall(r"\w+", label)[-1]
    return ConfigurationError(
        f"the {label} differs each time its file is loaded, so every run of {builder} would "
        "rebuild everything. Make it repeatable: seed it, sort it, or give it a fixed value. If it "
        f'decides no result, give untracked=["{name}"].'
    )


def _signatures(imports: Imports) -> dict[Address, Signature]:
    """Import the modules and return each part's signature. This runs in a new process."""
    return {address: own.signature for address, own in Proof(imports).found.items()}


class _Unpickler(pickle.Unpickler):
    """Unpickles the copy of one of the run's values.

    Where the value holds the object of another module variable, the pickle has only the names of
    that module and variable. The function `variable` turns those names into the worker's object.
    """

    def __init__(self, data: bytes, variable: Callable[[str, str], Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._variable = variable

    def persistent_load(self, address: Any) -> Any:
        return self._variable(*address)
