"""Back ends that execute detection and fitting."""
