-- The row before each of the shore's writes under a two-way rule. It is kept while `own_writes` has its key.
-- A conflict's ancestor is one of these. See hawser/core/conflicts/ancestry.py.
CREATE TABLE replaced_rows (
  key bytea NOT NULL,
  seq bigint NOT NULL,
  audience bigint NOT NULL,
  origin text NOT NULL,
  -- The positions of the changed columns, and the row, as MessagePack. The row may be encrypted. An insert has none.
  changed bytea NOT NULL,
  body bytea
);
CREATE INDEX ON replaced_rows (key, seq);
CREATE INDEX ON replaced_rows (audience, seq);

ALTER TABLE conflicts
  -- On a two-way rule, the seq up to which the evidence covers the shore's writes to the row.
  ADD shore_seq bigint,
  -- Whether the shore's row has yet to be read, or read again.
  ADD unread boolean NOT NULL DEFAULT false,
  -- The identity of the shore's row, if it shares a unique key with the ship's row but has another primary key.
  ADD rival bytea,
  ADD rival_key_hash bytea,
  -- Whether each end has inserted a record of its own.
  ADD two_records boolean NOT NULL DEFAULT false,
  -- The ship's last seq in the evidence. In a closed conflict, changes up to this seq were made before the verdict.
  ADD ship_seq bigint,
  -- The same as `backlog_seq`, for each rule whose table is related to this conflict's table by a foreign key.
  ADD related_backlogs jsonb;
CREATE INDEX ON conflicts (node, ship_seq) WHERE two_records;
CREATE INDEX ON conflicts (rival) WHERE closed_at IS NULL AND rival IS NOT NULL;

-- The undecided conflicts whose row the shore has written since their evidence was read.
CREATE VIEW outdated_conflicts AS
SELECT c.id, w.key FROM conflicts c JOIN own_writes w ON w.key = coalesce(c.rival, c.identity)
WHERE c.closed_at IS NULL AND c.state IN ('DETECTED', 'AWAITING_MANUAL') AND w.seq > c.shore_seq AND w.origin <> c.node
  AND EXISTS (SELECT FROM members m WHERE (m.node, m.audience) = (c.node, w.audience));
