"""Runs jobs on Ray: the session, resource planning, stages, the driver and its commit."""
