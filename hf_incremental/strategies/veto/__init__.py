"""Keep new labels from taking the texts of a few broad labels whose data is gone."""
