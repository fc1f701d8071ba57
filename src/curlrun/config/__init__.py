"""What a run is asked to do: the schema, and the migration of stored configs."""
