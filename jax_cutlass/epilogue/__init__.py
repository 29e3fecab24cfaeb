"""From a traced function to a small graph, and from that to C++."""
