"""The RAPiD descriptor, and the search for neighbours behind it."""
