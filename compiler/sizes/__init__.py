"""Symbolic integers: formulas, the guards that decide questions about them, and evaluation."""
