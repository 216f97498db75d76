"""From the loop IR to a list of launches: fusion, layout and the memory plan."""
