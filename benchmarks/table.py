"""The rows of the Markdown table that the benchmark prints."""

HEAD = "| workload | prefect-builders | maggma | hand-written | ratio |\n|---|---|---|---|---|"
compared = []
"""For the chart: each standalone workload that maggma ran too, with our seconds and its."""


def row(workload, ours, maggma=None, by_hand=None, note=""):
    notes = [f"{maggma.seconds / ours.seconds:.2f}× maggma's speed"] if maggma else []
    notes += [f"{ours.seconds / by_hand.seconds:.2f}× hand-written time"] if by_hand else []
    cells = [workload, ours, maggma or "", by_hand or "", "; ".join(filter(None, [*notes, note]))]
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
    if maggma and not workload.startswith("replica set"):
        compared.append((workload, ours.seconds, maggma.seconds))
