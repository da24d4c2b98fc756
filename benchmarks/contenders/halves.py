"""Two light maps that share a target, each with half of the source."""

from live import Double, store


def half(name, remainder):
    query = {"k": {"$mod": [2, remainder]}}
    source, target = store("source", "k"), store("ours", "k")
    return Double(source, target, name=name, query=query, shares_target=True)


even = half("even", 0)
odd = half("odd", 1)
