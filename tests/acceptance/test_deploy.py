"""What `deploy` tells Prefect, and what it refuses. No worker runs here."""

import sys
from contextlib import closing

import pytest
from prefect.client.orchestration import get_client
from prefect.flows import load_flow_from_entrypoint

from prefect_builders import ConfigurationError, deploy
from prefect_builders.deployments import automations as our_automations
from prefect_builders.deployments.code_locations import location_of
from prefect_builders.deployments.entrypoint import Entrypoint
from prefect_builders.flows.backlog import skip_surplus_runs
from prefect_builders.loading.files import load
from tests.support.operating import Api, Project, poll

PIPELINE = """
class Second(Multiply):
    pass

second = Second(store("doubled"), store("quadrupled"))
second.name = "Second"
__builders__ = [second, __builder__]
"""
OTHER_KINDS = """
from prefect_builders import builder_flow
from prefect_builders.dataflow import DataFlow
from prefect_builders.dataflow.nodes.builder import BuilderNode
from prefect_builders.mapreduce import ChainReducer

class Total:
    def __init__(self, data):
        self.data = data

    def run(self):
        return sum(self.data)

chain = ChainReducer.build_with([], Total, ([1, 2],))
dataflow = DataFlow("prices")
dataflow.add_nodes([BuilderNode("multiply", __builder__)])
flow = builder_flow(__builder__, name="own name")
"""
SAVING = """
from prefect_builders.dataflow import DataFlow
from prefect_builders.dataflow.nodes.pandas import StoreReader, StoreWriter

read, save = StoreReader("read", store("items")), StoreWriter("save", __builder__.target)
saving = DataFlow("saving")
saving.add_edge(read @ "dataset" > save @ "dataset")
"""
DESCRIBED = '''
def halved(item):
    """Halves n.

    Odd numbers round down.
    """
    return {"n": item["n"] // 2}

half = MapBuilder.from_function(halved, store("doubled"), store("halves"))
__builders__ = [__builder__, half, shuffled, MapBuilder.from_function(dict, store("a"), store("b"))]
'''
CONTAINER = {
    "job_configuration": {"image": "{{ image }}", "env": "{{ env }}", "cpu": "{{ cpu }}"},
    "variables": {
        "type": "object",
        "properties": {
            "image": {"type": "string"},
            "env": {"type": "object"},
            "cpu": {"type": "integer"},
        },
    },
}


@pytest.fixture
def api(prefect):
    with closing(Api(prefect)) as api:
        yield api


@pytest.fixture
def project(tmp_path, monkeypatch):
    project = Project(tmp_path)
    monkeypatch.chdir(project.code)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    return project


def add(project, text):
    with (project.code / "shop.py").open("a") as file:
        file.write(text)


def automations(api, deployment):
    return api.get(f"automations/related-to/prefect.deployment.{deployment}")


def test_the_command_deploys_and_deploying_again_updates_in_place(api, project):
    pool = api.pool()
    done = project.run(
        *("prefect-builders", "deploy", "shop.py", "--pool", pool, "--queue", "night"),
        *("--cron", "0 3 * * *", "--timezone", "Europe/Paris", "--tags", "a", "--tags", "b"),
        *("--job-variable", "env.LEVEL=3", "--job-variable", "stream_output=false"),
        *("--retries", "5", "--after", "Import"),
    )
    assert (done.returncode, done.stderr) == (0, "")
    first = api.deployment(f"{project.name}/shop")
    assert f"Deployed {project.name}/shop: {api.server.url}" in done.stdout
    schedule = first["schedules"][0]["schedule"]
    assert (schedule["cron"], schedule["timezone"]) == ("0 3 * * *", "Europe/Paris")
    assert (first["work_queue_name"], sorted(first["tags"])) == (
        "night",
        ["a", "b", "doubled", "items"],
    )
    assert first["job_variables"]["env"]["LEVEL"] == "3"
    assert first["job_variables"]["stream_output"] is False
    assert first["entrypoint"].endswith(".file=shop%2Epy&retries=5")
    assert first["global_concurrency_limit"]["limit"] == 1
    assert first["concurrency_options"]["collision_strategy"] == "ENQUEUE"
    assert len(automations(api, first["id"])) == 2

    api.post(f"deployments/{first['id']}/pause_deployment")
    [again] = deploy("shop.py", pool=pool)
    second = api.deployment(again.name)
    assert (second["id"], second["paused"]) == (first["id"], True)
    assert (second["schedules"], sorted(second["tags"])) == ([], ["doubled", "items"])
    assert second["work_queue_name"] in ("default", None)
    assert "stream_output" not in second["job_variables"]
    assert len(automations(api, first["id"])) == 1


def test_the_description_has_the_stores_and_whole_docstrings(api, project):
    add(project, DESCRIBED)
    [made] = deploy("shop.py", pool=api.pool())
    description = api.deployment(made.name)["description"]
    assert "` halved ` reads ` shop.db:doubled ` and writes ` shop.db:halves `" in description
    assert "Halves n.\n\nOdd numbers round down.\n" in description
    assert "multiplier : int\n    What to multiply by." in description
    assert description.count("```text") == 2


def test_another_file_of_the_same_name_is_refused(api, project, tmp_path):
    pool, twin = api.pool(), Project(tmp_path / "twin", name=project.name)
    [made] = deploy("shop.py", pool=pool)
    assert deploy(project.code / "shop.py", pool=pool) == [made]
    for arguments in (
        {"target": "shop.py", "source": twin.code},
        {"target": twin.code / "shop.py"},
    ):
        with pytest.raises(ConfigurationError, match=r"another --name.*--replace"):
            deploy(**arguments, pool=pool)
    assert "twin" not in str(api.deployment(made.name))
    assert deploy("shop.py", pool=pool, source=twin.code, replace=True) == [made]
    assert "twin" in str(api.deployment(made.name)["pull_steps"])


def test_a_refused_automation_changes_nothing(api, project, monkeypatch):
    def unacceptable(*arguments):
        automation = run_after(*arguments)
        automation.actions[0].parameters = {"query": "{{ a template that is never closed"}
        return automation

    def state():
        found = automations(api, made.id)
        return api.deployment(made.name), {
            each["name"]: each["trigger"]["within"] for each in found
        }

    pool, run_after = api.pool(), our_automations.run_after
    deploy("shop.py", pool=pool, after="Export")
    [made] = deploy("shop.py", pool=pool, after="Import")
    before = state()
    assert f"{made.name}: run after Import" in before[1]
    monkeypatch.setattr(our_automations, "run_after", unacceptable)
    for name in ("shop", "new"):
        with pytest.raises(ConfigurationError, match="Prefect refused"):
            deploy("shop.py", pool=pool, name=name, interval="1h", after="B", crash_after=99)
    assert (state(), api.deployment(f"{project.name}/new")) == (before, None)


def test_one_scheduled_run_waits_and_no_persons_run_is_dropped(api, project):
    [made] = deploy("shop.py", pool=api.pool(), interval="1s")
    by_hand = {api.start(made.id), api.start(made.id)}
    api.post(f"deployments/{made.id}/schedule", min_runs=4, max_runs=4)
    scheduled = poll(lambda: len(runs := api.runs(made.id)) >= 6 and runs)
    scheduled = [run["id"] for run in scheduled if run["id"] not in by_hand][:4]
    for run in scheduled:
        api.set_state(run, "SCHEDULED", "AwaitingConcurrencySlot")
    api.request("PATCH", f"flow_runs/{scheduled[3]}", {"parameters": {"full": True}})
    with get_client(sync_client=True) as client:
        skip_surplus_runs(client, client.read_flow_run(scheduled[0]))
    assert [api.state(run)["name"] == "Skipped" for run in scheduled] == [False, True, True, False]
    assert {api.state(run)["type"] for run in by_hand} == {"SCHEDULED"}


def test_an_entrypoint_and_a_form_of_the_first_release_still_run(api, project):
    path = "prefect_builders.deployments.entrypoint.file=shop%2Epy&workers=1&max_failures=3"
    sent = {"full": False, "retry_failed": False, "query": None, "limit": None, "chunks": None}
    project.fill()
    assert load_flow_from_entrypoint(path)(**sent, workers=1, multiplier=2).built == 12


def test_the_server_refuses_bad_answers(api, project):
    [made] = deploy("shop.py", pool=api.pool())
    for answers in ({"multiplier": "many"}, {"limit": 0}, {"workers": -1}, {"query": "x"}):
        path = f"deployments/{made.id}/create_flow_run"
        assert api.request("POST", path, {"parameters": answers}).status_code == 409
    assert api.runs(made.id) == []


def test_a_list_is_one_pipeline_or_one_deployment_each(api, project):
    add(project, PIPELINE)
    pool = api.pool()
    [whole] = deploy("shop.py", pool=pool)
    each = deploy("shop.py", pool=pool, each=True)
    [part] = deploy("shop.py", pool=pool, select="Second", upstream=True)
    [second] = deploy("shop.py", pool=pool, select="Second", after=project.name)
    assert [made.name for made in each] == [f"{project.name}/shop", "Second/shop"]
    assert second == each[1]
    assert (whole.name, part.name) == ("pipeline/shop", "pipeline/shop-Second-upstream")
    assert "multiplier" in api.deployment(second.name)["parameter_openapi_schema"]["properties"]
    for itself in ("Second", "pipeline"):
        with pytest.raises(ConfigurationError, match="would run after itself"):
            deploy("shop.py", pool=pool, after=itself)
    add(project, "second.name = __builder__.name")
    with pytest.raises(ConfigurationError, match="nothing would follow"):
        deploy("shop.py", pool=pool, after=f"{project.name}.doubled")


@pytest.mark.parametrize("variable", ["chain", "dataflow", "flow"])
def test_chains_dataflows_and_flows_load_from_their_entrypoints(api, project, variable):
    add(project, OTHER_KINDS)
    [made] = deploy(f"shop.py:{variable}", pool=api.pool(), retries=4)
    flow = load_flow_from_entrypoint(api.deployment(made.name)["entrypoint"])
    assert made.name == f"{flow.name}/shop-{variable}"
    assert ("multiplier" in flow.parameters.properties) == (variable == "flow")


def test_image_and_job_variables_pass_through_to_a_container_pool(api, project):
    pool = api.pool("kubernetes", CONTAINER)
    env = {"SHOP_PASSWORD": "{{ prefect.blocks.secret.shop }}"}
    [made] = deploy("shop.py", pool=pool, image="shop:1", job_variables={"cpu": 4, "env": env})
    found = api.deployment(made.name)
    assert (found["job_variables"]["image"], found["job_variables"]["cpu"]) == ("shop:1", 4)
    assert found["job_variables"]["env"].items() > env.items()
    assert str(project.code) not in str(found)
    with pytest.raises(ConfigurationError, match="kubernetes pool cannot see"):
        deploy(project.code / "shop.py", pool=pool)


def test_a_module_level_object_is_deployed_by_its_variable(api, project, monkeypatch):
    monkeypatch.delitem(sys.modules, "shop", raising=False)
    [made] = deploy(load("shop.py:shuffled"), pool=api.pool())
    assert api.deployment(made.name)["entrypoint"].endswith("file=shop%2Epy%3Ashuffled")


def test_git_credentials_stay_a_reference():
    step = location_of("git@example.invalid:shop.git", "main", "secret/git-token").pull_step
    [inputs] = step.values()
    assert inputs["access_token"] == "{{ prefect.blocks.secret.git-token }}"


@pytest.mark.parametrize(
    ("code", "arguments", "problem"),
    [
        ("", {"pool": "nowhere"}, "no work pool 'nowhere'"),
        ("", {"cron": "every day"}, "not a cron schedule"),
        ("", {"name": "a/b"}, "must be text without"),
        ("", {"queue": "a/b"}, "must be text without"),
        ("", {"retries": -1}, "retries must be"),
        ("", {"crash_after": 5}, "crash_after must be"),
        ("", {"upstream": True}, "need a builder to select"),
        ("", {"select": "Nobody"}, "Nobody"),
        ("", {"image": "shop:1"}, "has no job variable image"),
        ("", {"job_variables": {"stream_output": "loud"}}, "job variable stream_output"),
        ("", {"job_variables": {"env.DB_PASSWORD": "hunter2"}}, "would show the password"),
        ("", {"job_variables": {"env": {"DB": "mongodb://a:hunter2@db"}}}, "would show the pass"),
        ("", {"source": "https://a:hunter2@localhost/shop.git"}, "would show the login"),
        ("", {"source": "absent"}, "neither a folder nor a git URL"),
        ("", {"branch": "main"}, "need a git URL"),
        ("", {"dask": "tcp://127.0.0.1:1"}, "cannot be reached from other machines"),
        ("import absent_library", {}, "absent_library"),
        ("__builder__ = 3", {}, "int"),
        ("from prefect_builders import deploy\ndeploy(__file__, pool='p')", {}, "__main__"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(api, project, code, arguments, problem):
    add(project, code)
    with pytest.raises(ConfigurationError, match=problem) as refusal:
        deploy("shop.py", **{"pool": api.pool(), **arguments})
    assert "hunter2" not in str(refusal.value)
    assert api.post("flows/filter", flows={"name": {"any_": [project.name]}}) == []


def test_the_code_in_git_is_checked_and_not_the_working_copy(api, project):
    pool, url = api.pool(), project.commit()
    add(project, "\nuncommitted = shuffled\n")
    with pytest.raises(ConfigurationError, match="has no uncommitted"):
        deploy("shop.py:uncommitted", pool=pool, source=url)
    with pytest.raises(ConfigurationError, match="a path inside the repository"):
        deploy("../shop.py", pool=pool, source=url)
    add(project, "\n__builder__ = Multiply(store('items'), SQLiteStore('here.db', 't', key='k'))")
    with pytest.raises(ConfigurationError, match="thrown away after each run"):
        deploy("shop.py", pool=pool, source=project.commit())
    add(project, SAVING)
    with pytest.raises(ConfigurationError, match="thrown away after each run"):
        deploy("shop.py:saving", pool=pool, source=project.commit())
    assert project.code.samefile(".")


def test_a_clone_that_fails_gives_one_line(api, project, tmp_path):
    source = (tmp_path / "absent").as_uri()
    done = project.run(
        "prefect-builders", "deploy", "shop.py", "--pool", api.pool(), "--source", source
    )
    assert (done.returncode, done.stderr.startswith("error: cannot clone")) == (2, True)
    assert "Traceback" not in done.stderr


def test_the_command_gives_one_line_and_status_2(project, dead_port):
    for url, problem in [
        ("", "a deployment needs a Prefect server"),
        (f"http://127.0.0.1:{dead_port}/api", "cannot reach Prefect"),
    ]:
        env = {"PREFECT_API_URL": url}
        done = project.run("prefect-builders", "deploy", "shop.py", "--pool", "p", env=env)
        assert (done.returncode, done.stderr.count("\n")) == (2, 1)
        assert problem in done.stderr


def test_any_file_name_survives_the_entrypoint():
    entrypoint = Entrypoint(
        "a b/é&c=.py:x", "2.5", "tcp://h:1", {"chunk_timeout": 0.5, "upstream": True}
    )
    attribute = entrypoint.path.rpartition(".")[2]
    assert ":" not in attribute
    assert Entrypoint.parse(attribute) == entrypoint
