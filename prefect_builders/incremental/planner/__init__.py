"""What each candidate needs: the comparison, and the lists of work that come of it."""
