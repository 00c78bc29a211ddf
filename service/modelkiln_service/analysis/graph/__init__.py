"""The structure of a graph: its edges, running order, ports, attribute names and shared weights."""
