"""Telling people and programs when findings begin and end. docs/guides/alerts.md is the manual."""
