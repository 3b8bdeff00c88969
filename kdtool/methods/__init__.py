"""One short file per method: a typed config and a module that returns named losses."""
