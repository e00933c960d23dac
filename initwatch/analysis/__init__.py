"""Questions about a dataflow. Free of torch."""
