-- Small JSON documents; see facts.py.
CREATE TABLE facts (name TEXT PRIMARY KEY, body TEXT NOT NULL);

CREATE TABLE assignments (id INTEGER PRIMARY KEY, body TEXT NOT NULL);

-- Changes that have no result yet: one rule version's part of a page. See hawser/core/pages.py.
CREATE TABLE outbox (
  rule TEXT NOT NULL,
  assignment INTEGER NOT NULL,
  page INTEGER NOT NULL,
  opens INTEGER NOT NULL,
  -- Where its records start in Kafka, as an offset and in bytes.
  queue_offset INTEGER NOT NULL,
  queue_bytes INTEGER NOT NULL,
  first_seq INTEGER NOT NULL,
  last_seq INTEGER PRIMARY KEY,
  size_bytes INTEGER NOT NULL,
  changes INTEGER NOT NULL,
  change_bytes INTEGER NOT NULL,
  last_freeing_seq INTEGER NOT NULL,
  light INTEGER NOT NULL,
  oldest_time TEXT,
  newest_time TEXT,
  body BLOB NOT NULL
);
CREATE INDEX outbox_by_rule ON outbox (rule, last_seq);
CREATE INDEX outbox_freeing ON outbox (rule, last_freeing_seq) WHERE last_freeing_seq > 0;
CREATE INDEX outbox_oldest ON outbox (rule, oldest_time) WHERE oldest_time IS NOT NULL;
CREATE INDEX outbox_newest ON outbox (rule, newest_time) WHERE newest_time IS NOT NULL;

-- Each rule's way up. Its seqs are made up to `last_seq`, in parcels up to `sealed`, stored by the shore up to
-- `received`, and have results up to `finished`.
CREATE TABLE flows (
  rule TEXT PRIMARY KEY,
  last_seq INTEGER NOT NULL DEFAULT 0,
  sealed INTEGER NOT NULL DEFAULT 0,
  ever_sealed INTEGER NOT NULL DEFAULT 0,
  received INTEGER NOT NULL DEFAULT 0,
  finished INTEGER NOT NULL DEFAULT 0,
  captured INTEGER NOT NULL DEFAULT 0,
  captured_bytes INTEGER NOT NULL DEFAULT 0,
  pending_events INTEGER NOT NULL DEFAULT 0,
  pending_bytes INTEGER NOT NULL DEFAULT 0,
  outside_events INTEGER NOT NULL DEFAULT 0,
  outside_bytes INTEGER NOT NULL DEFAULT 0,
  merged INTEGER NOT NULL DEFAULT 0,
  expired INTEGER NOT NULL DEFAULT 0
);

-- The bytes of the parcels in the fact Parcels.
CREATE TABLE parcels (number INTEGER PRIMARY KEY AUTOINCREMENT, body BLOB NOT NULL);

-- The baselines of the shore's rows that have missed expired changes.
CREATE TABLE lapsed (rule TEXT, key BLOB, baseline BLOB NOT NULL, PRIMARY KEY (rule, key)) WITHOUT ROWID;

-- With an empty rule, all of the day's bytes.
CREATE TABLE usage (
  day TEXT, rule TEXT, up INTEGER NOT NULL, down INTEGER NOT NULL, told INTEGER NOT NULL DEFAULT 0, PRIMARY KEY (day, rule)
);

-- The baselines of rows that the shore keeps but that are no longer sent.
CREATE TABLE stale (rule TEXT, key BLOB, baseline BLOB NOT NULL, PRIMARY KEY (rule, key)) WITHOUT ROWID;

CREATE TABLE rejections (seq INTEGER PRIMARY KEY, rule TEXT NOT NULL, reason TEXT NOT NULL);

-- The starts of parcels of commands.
CREATE TABLE slices (parcel INTEGER, offset INTEGER, size_bytes INTEGER NOT NULL, body BLOB NOT NULL, PRIMARY KEY (parcel, offset));

-- Batches of commands that have been acknowledged but not yet applied.
CREATE TABLE mailbox (
  stream TEXT NOT NULL,
  last_turn INTEGER NOT NULL,
  first_turn INTEGER NOT NULL,
  assignment INTEGER NOT NULL,
  size_bytes INTEGER NOT NULL,
  -- Its commands by rule, as JSON.
  tally TEXT NOT NULL,
  body BLOB NOT NULL,
  PRIMARY KEY (stream, last_turn)
);

-- The ship's last change to each key of a two-way rule, until the shore's `seen` has passed it.
CREATE TABLE own_writes (key BLOB PRIMARY KEY, rule TEXT NOT NULL, seq INTEGER NOT NULL) WITHOUT ROWID;
CREATE INDEX own_writes_by_age ON own_writes (rule, seq);

-- What the shore wants read for its snapshots, until the replies are in the outbox.
CREATE TABLE asks (number INTEGER PRIMARY KEY, body BLOB NOT NULL);
