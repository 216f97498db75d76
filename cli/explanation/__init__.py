"""The account that `mortise explain` gives, and its forms as text and as a page."""
