"""The report that `mortise explain` gives, as text or as a web page."""
