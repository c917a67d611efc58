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
