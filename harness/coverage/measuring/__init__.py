"""Measuring coverage in every rank."""
