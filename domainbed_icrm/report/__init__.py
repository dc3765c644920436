"""From records to selection, tables and plots."""
