"""Reading status pages, summaries and events from a real Prefect server."""

from tests.support.operating import poll


def latest_page(api, store):
    found = {"key": {"like_": f"status-{store.collection_name}"}}
    [latest] = api.post("artifacts/latest/filter", artifacts=found)
    return latest


def page(api, store):
    return latest_page(api, store)["data"]


def heading(api, store):
    """The verdict on a target's page, or None if it has no page yet."""
    found = {"key": {"like_": f"status-{store.collection_name}"}}
    pages = api.post("artifacts/latest/filter", artifacts=found)
    return pages[0]["data"].partition("\n")[0].removeprefix("## ") if pages else None


def run_of(state):
    return str(state.state_details.flow_run_id)


def summary_card(api, run):
    """The summary of a run's last attempt."""
    cards = [each for each in api.artifacts(run) if (each["key"] or "").endswith("summary")]
    [card] = [each for each in cards if not each["description"].startswith("Earlier attempt")]
    return card


def summary(api, state):
    return summary_card(api, run_of(state))["data"]


def events_of(api, resource, count=1, prefix="prefect"):
    """A resource's events, oldest first, once there are at least `count`."""
    wanted = {"resource": {"id": [resource]}, "event": {"prefix": [prefix]}, "order": "ASC"}

    def arrived():
        found = api.post("events/filter", filter=wanted)["events"]
        return len(found) >= count and found

    return poll(arrived)
