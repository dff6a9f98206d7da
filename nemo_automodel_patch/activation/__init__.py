"""How patches go live: the start-up entry, the import hook, the table, and apply / revert / status."""
