"""The fault test: clients keep a history while real processes fail, and a checker judges it."""
