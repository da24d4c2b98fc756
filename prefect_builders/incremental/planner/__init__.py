"""What each candidate needs: the comparison, and the lists of work that come of it.

Start at `work.find_work`. It runs a `Comparison` over the candidates, and collects the outcome in
`Findings`.
"""
