"""Asking a real Prefect server about a flow run."""

from tests.support.servers import wait_for

ENDED = ("COMPLETED", "FAILED", "CANCELLED")


def _run_id(state):
    return str(state.state_details.flow_run_id)


def task_runs(server, state, count):
    """The flow run's task runs by name, once the server has seen `count` of them end."""

    def ended():
        runs = server.post("task_runs/filter", flow_runs={"id": {"any_": [_run_id(state)]}})
        done = {r["name"]: r for r in runs if r["state_type"] in ENDED}
        return len(done) >= count and done

    return wait_for(ended)


def logs(server, state):
    found = server.post("logs/filter", logs={"flow_run_id": {"any_": [_run_id(state)]}})
    return [log["message"] for log in found]
