"""Any program that speaks the line protocol of docs/engines.md, as an Engine."""
