-- Small JSON documents; see facts.py.
CREATE TABLE facts (name TEXT PRIMARY KEY, body TEXT NOT NULL);

CREATE TABLE assignments (id INTEGER PRIMARY KEY, body TEXT NOT NULL);

-- Runs of consecutive changes that have no result yet.
CREATE TABLE outbox (
  last_seq INTEGER PRIMARY KEY,
  boundary INTEGER NOT NULL,
  queue_offset INTEGER NOT NULL,
  tally BLOB NOT NULL,
  body BLOB NOT NULL
);

CREATE TABLE backlogs (
  rule TEXT PRIMARY KEY,
  captured INTEGER NOT NULL,
  pending_events INTEGER NOT NULL,
  pending_bytes INTEGER NOT NULL
);

-- The baselines of rows that the shore keeps but that are no longer sent.
CREATE TABLE stale (rule TEXT, key BLOB, baseline BLOB NOT NULL, PRIMARY KEY (rule, key)) WITHOUT ROWID;

CREATE TABLE rejections (seq INTEGER PRIMARY KEY, rule TEXT NOT NULL, reason TEXT NOT NULL);

-- Batches of commands that have been acknowledged but not yet applied.
CREATE TABLE mailbox (
  stream TEXT NOT NULL,
  last_seq INTEGER NOT NULL,
  first_seq INTEGER NOT NULL,
  assignment INTEGER NOT NULL,
  boundary INTEGER NOT NULL,
  commands INTEGER NOT NULL,
  size_bytes INTEGER NOT NULL,
  body BLOB NOT NULL,
  PRIMARY KEY (stream, last_seq)
);

-- The ship's last change to each key of a two-way rule, until the shore's `seen` has passed it.
CREATE TABLE own_writes (key BLOB PRIMARY KEY, rule TEXT NOT NULL, seq INTEGER NOT NULL) WITHOUT ROWID;
CREATE INDEX own_writes_by_age ON own_writes (rule, seq);

-- What the shore wants read for its snapshots, until the replies are in the outbox.
CREATE TABLE asks (number INTEGER PRIMARY KEY, body BLOB NOT NULL);
