"""The primitive factory, sharding, `explain`, and the checks that all arguments share."""
