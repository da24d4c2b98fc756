"""The nodes that come with this package. A library of them is imported when first used."""
