"""The structure of a graph: its edges, ports, attribute names and shared weights."""
