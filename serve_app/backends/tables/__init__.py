"""Models that take rows of a table: trees, scikit-learn and MLflow."""
