"""The variables that the user's pydantic-settings class reads."""

import os
from functools import lru_cache
from pathlib import Path

import pytest
from pydantic import AliasChoices, BaseModel, Field, SecretStr
from pydantic_settings import BaseSettings

from prefect_builders import MapBuilder
from prefect_builders.incremental.fingerprint import fingerprint
from prefect_builders.stores import MemoryStore
from tests.support.project import fingerprint_in
from tests.support.shop import column, docs


class Service(BaseModel):
    retries: int = 0
    key: SecretStr | None = None


@pytest.fixture
def new_process(monkeypatch, tmp_path):
    """Makes the class, its cache and the builder anew, over the same stores."""
    monkeypatch.chdir(tmp_path)
    for name in ("SHOP_TOKEN", "SHOP_SERVICE__KEY", "SHOP_PIN"):
        monkeypatch.setenv(name, "old")
    source, target = MemoryStore(key="k"), MemoryStore(key="k")
    source.update(docs())

    def builder(cached=True, **options):
        class Settings(
            BaseSettings, env_prefix="SHOP_", env_nested_delimiter="__", env_file=".env"
        ):
            rate: int = 1
            extra: int = Field(0, validation_alias=AliasChoices("SHOP_BONUS", "SHOP_TIP"))
            service: Service = Service()
            token: SecretStr
            number: SecretStr | None = Field(None, alias="SHOP_PIN")

        get = lru_cache(lambda: Settings()) if cached else Settings

        def function(doc):
            os.getenv(str(doc["k"]))  # with a computed name, any text may be that of a variable
            return {"a": get().rate + get().extra + get().service.retries}

        return MapBuilder.from_function(function, source, target, **options)

    return builder


@pytest.mark.parametrize("cached", [True, False])
@pytest.mark.parametrize(
    ("name", "total"),
    [("SHOP_RATE", 5), ("shop_rate", 5), ("SHOP_TIP", 6), ("SHOP_SERVICE__RETRIES", 6)],
)
def test_a_variable_counts(new_process, monkeypatch, cached, name, total):
    assert [new_process(cached).run().built for _ in range(2)] == [6, 0]
    monkeypatch.setenv(name, "5")
    builder = new_process(cached)
    assert "environment variable SHOP_" in builder.plan().notes[0]
    assert [builder.run().built, builder.run().built, column(builder.target, "a")[0]] == [
        6,
        0,
        total,
    ]


def test_so_does_its_file(new_process):
    new_process().run()
    Path(".env").write_text("SHOP_RATE=4\n")
    builder = new_process()
    assert (builder.run().built, column(builder.target, "a")[0]) == (6, 4)


def test_a_cached_instance_does_not_lend_old_results_the_new_value(new_process, monkeypatch):
    builder = new_process()
    builder.run()
    monkeypatch.setenv("SHOP_RATE", "5")
    builder.run()
    new_process().run()
    assert column(builder.target, "a")[0] == 5


@pytest.mark.parametrize("name", ["SHOP_TOKEN", "SHOP_SERVICE__KEY", "SHOP_PIN", "SHOP_OTHER"])
def test_a_secret_or_another_variable_does_not(new_process, monkeypatch, name):
    new_process().run()
    monkeypatch.setenv(name, "new")
    assert new_process().run().built == 0


@pytest.mark.parametrize("name", ["rate", "SHOP_RATE"])
def test_nor_does_one_that_is_untracked(new_process, monkeypatch, name):
    new_process(untracked=[name]).run()
    monkeypatch.setenv("SHOP_RATE", "5")
    assert new_process(untracked=[name]).run().built == 0


def test_no_value_is_kept_and_a_bad_one_is_left_to_the_users_code(new_process, monkeypatch):
    monkeypatch.setenv("SHOP_SERVICE", "no JSON")
    monkeypatch.delenv("SHOP_TOKEN")
    assert "no JSON" not in repr(fingerprint(new_process(), {}))


def test_a_prefix_may_be_given_in_the_call(monkeypatch):
    class Settings(BaseSettings):
        rate: int = 1

    def function(doc):
        return {"a": Settings(_env_prefix="SHOP_").rate}

    builder = MapBuilder.from_function(function, MemoryStore(), MemoryStore())
    before = fingerprint(builder, {}).digest
    monkeypatch.setenv("SHOP_RATE", "5")
    assert fingerprint(builder, {}).digest != before


JOB = """
import functools, json
from pydantic import model_validator
from pydantic_settings import BaseSettings
from prefect_builders import MapBuilder
from prefect_builders.stores import MemoryStore

class Settings(BaseSettings, env_prefix="APP_"):
    model: str = "small"
    log_level: str = "INFO"
{code}
job = MapBuilder.from_function(f, MemoryStore(), MemoryStore(), {options})
"""
CACHED = "@functools.cache\ndef get() -> Settings:\n    return Settings()\n"
ONE_FIELD = [
    "settings = Settings()\nf = lambda d: settings.model",
    "settings = Settings()\ndef f(d):\n    mine = settings\n    return mine.model",
    "f = lambda d: Settings().model",
    "exec('def other(): pass')\nf = lambda d: other() or Settings().model",
    CACHED + "f = lambda d: get().model",
    "    def name(self): return self.model\nsettings = Settings()\nf = lambda d: settings.name()",
]
ANY_FIELD = [
    "settings = Settings()\nf = lambda d: settings.model_dump()",
    "settings = Settings()\nf = lambda d: f'{settings}'",
    "settings = Settings()\nf = lambda d: getattr(settings, d['name'])",
    "settings = Settings()\nf = lambda d: settings",
    "settings = Settings()\ndef f(d):\n    mine = settings\n    return dict(mine)",
    "settings = Settings()\nexec('f = lambda d: str(settings)')",
    "ALL = [Settings()]\nf = lambda d: str(ALL)",
    CACHED + "f = lambda d: dict(get())",
    "    def text(self): return repr(self)\nsettings = Settings()\nf = lambda d: settings.text()",
    "    def __call__(self): return vars(self)\nboth = Settings()\nf = lambda d: both().get",
    """    @model_validator(mode="before")
    def derive(cls, given): return {"model": str(given)}
f = lambda d: Settings().model""",
]


@pytest.fixture
def counting(tmp_path_factory, monkeypatch):
    """Gives the variables whose change gives a new process another fingerprint."""

    def digest(job, **variables):
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            return fingerprint_in(tmp_path_factory.mktemp("app"), {"job.py": job}, "job").digest

    def counting(code, options=""):
        job = JOB.format(code=code, options=options)
        names = ["APP_MODEL", "APP_LOG_LEVEL"]
        return [name for name in names if digest(job, **{name: "other"}) != digest(job)]

    return counting


@pytest.mark.parametrize("code", ONE_FIELD)
def test_only_the_fields_that_are_read_count(counting, code):
    assert counting(code) == ["APP_MODEL"]


@pytest.mark.parametrize("code", ANY_FIELD)
def test_all_count_if_the_code_may_read_any(counting, code):
    assert counting(code) == ["APP_MODEL", "APP_LOG_LEVEL"]


@pytest.mark.parametrize("name", ["log_level", "APP_LOG_LEVEL"])
def test_untracked_leaves_out_a_field_of_an_instance(counting, name):
    assert counting(ANY_FIELD[0], f"untracked=[{name!r}]") == ["APP_MODEL"]
