"""The sizes at which the engine splits its work, so that memory and queries stay bounded.

No result may depend on any of them. The model test shows that by running with all of them set
tiny. For that to work, read one as `limits.NAME` at the moment of use, and never copy it into a
default argument or another constant. Every value may be as small as 1.
"""

MEGABYTE = 2**20

# Pages: how much of a stream is handled in one step.

KEYS_PER_PAGE = 5_000
"""Keys that are compared, marked or removed together."""
SOURCE_PAGE = 20_000
"""Source documents that are scanned or asked for together."""
COLUMN_ROWS = 5_000
"""Rows in one page of a store's `columns`."""
DECODED_PAGE_BYTES = 64_000
"""BSON that is decoded in one call. It grows tenfold, which still fits the processor's cache."""
KEY_LIST_LENGTH = 50_000
KEY_LIST_BYTES = 2 * MEGABYTE
"""Keys that one query may name. MongoDB refuses a query of more than 16 MB."""
CLUSTERED_SEEKS = 1_000
"""`_id`s in one query of a clustered collection, where each is a clause of its own."""
COMBINATIONS_PER_QUERY = 1_000
"""References of several fields in one query, where each may be a clause of its own."""
SCAN_BATCH = 5_000
"""Small rows in one reply of MongoDB's."""
FETCH_BATCH = 1_000
"""Whole documents in one reply of MongoDB's. Larger replies outgrow the processor's cache."""
SQLITE_PAGE_ROWS = 500
SQLITE_PAGE_BYTES = 4 * MEGABYTE
"""What one SQLite statement reads."""
PROXY_PAGE_ROWS = 2_000
PROXY_PAGE_BYTES = 8 * MEGABYTE
"""What a worker gets at once from a store that lives in its supervisor."""
CACHE_PAGE = 200
"""Items that are looked up in the cache together."""

# Bundles: items that are read together, although each has several documents.

BUNDLE_DOCUMENTS = 5_000
BUNDLE_BYTES = 32 * MEGABYTE
"""What a bundle may hold. A single item may be larger."""
LOOKUP_PAGE_ITEMS = 1_000
LOOKUP_PAGE_BYTES = 8 * MEGABYTE
"""Items that wait in memory while their references are fetched."""
LOOKUP_KEPT_BYTES = 32 * MEGABYTE
"""Answers that one look-up remembers."""

# Batches and chunks: what is written, or handed to a worker, at once.

BATCH_BYTES = 16 * MEGABYTE
"""Documents that are written together."""
CROWDED_BATCH = 5_000
"""Results in a batch where the server shares the workers' cores, and each write is a pause."""
MAPPED_BATCH = 5_000
"""Source documents whose pairs a map-reduce writes together. No reader waits for those."""
CHUNK_DOCUMENTS = 50_000
"""Source documents in a chunk, unless the run asks for a number of chunks."""
LARGEST_CALL_CHUNK = 100_000
"""Items at which a chunk is cut even if that splits a batch, or the items of one input."""
COMBINE_EVERY = 1_000
"""Values of one key that a map-reduce holds before it calls the combiner. A key with this many
pairs is combined in buckets. This and the next decide how a combiner's floats are rounded."""
BUCKET_SIZE = 200
"""The pairs in an average leaf of those buckets, and the leaves in an average branch."""
BUCKET_BYTES = 8 * MEGABYTE
"""The partial results that one stored bucket holds."""
PARQUET_PART_ROWS = 20_000
PARQUET_PART_BYTES = 16 * MEGABYTE
"""What one file of a `ParquetSink` is filled to, and so what one edit rewrites."""

# Spools: lists that move to a temporary file, or to the ledger, when they grow.

SPOOL_PAGE_WEIGHT = 5_000
SPOOL_MEMORY_BYTES = MEGABYTE
SORT_RUN_ROWS = 50_000
SORT_RUN_BYTES = 32 * MEGABYTE
"""What is sorted in memory."""
SORT_BLOCKS_PER_RUN = 200
"""Merging holds one block of each run, so this many runs take the memory of one."""
NEW_AT_ONCE = 500
"""New items that the planner adds to its work together."""
ANNOUNCED_ITEMS = 1_000
"""The first items of a plan, which are announced one by one so that workers can start early."""
STORED_PAGE_ENTRIES = 50_000
LEDGER_PART_BYTES = 8 * MEGABYTE
"""What one document of the ledger holds."""

# Collections that have no index for what a run looks for.

LARGE_COLLECTION = 10_000
"""Documents from which a missing index is worked around, and pointed out."""
UNINDEXED_QUERIES = 3
"""Queries that may each read such a collection before its `_id`s are noted in one pass."""
NEEDLESS_DOCUMENTS = 5_000
"""Documents that queries may give in vain before a run asks whether such a pass is cheaper."""

# Links and feeds: beyond these, a run looks at more items instead of listing the right ones.

MAX_LINKS = 10_000
"""Links in a group's mark. A larger group has one link that stands for any document."""
LINKS_IN_A_MARK = 20
"""Links that look-ups may add to a mark. More go into lists beside the target."""
LINKS_PER_LIST = 500
LINK_LISTS_PER_WRITE = 500
"""About how long such a list may be, and how many are written together."""
LEAST_CHANGES = 10_000
MOST_CHANGES = 200_000
"""The bounds on the number of changes that a run reads from a feed before it prefers a scan."""
MANY_WRITES = 5_000
"""Writes beyond which a run checks its target by reading it, and not by reading its feed."""
KEPT_WRITES = 100_000
"""Writes that the change log of a SQLite collection remembers."""
SHARED_STREAM_WRITES = 50_000
"""Writes that a watch's shared change stream remembers. Older ones are read from the server."""
COUNTED_PER_CHANGE = 10
"""Documents of an input that a run will count for each change to it, or for each item it builds."""

# Releases.

COPIED_IN_ONE_PART = 10_000
"""Documents that MongoDB copies with one command. It copies more in two halves at once."""
DIFF_PAGE = 500
"""Keys whose live and staged documents `diff` holds at once."""
DIFF_FIELDS = 1_000
"""Fields that `diff` counts by name. Any others are counted together."""
