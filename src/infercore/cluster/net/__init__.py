"""How machines find, trust and reach each other."""
