"""The structure of a graph: its edges, running order, ports and shared weights."""
