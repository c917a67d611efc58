-- The row that each of the shore's writes under a two-way rule replaced, for as long as `own_writes` has its key.
-- A conflict's ancestor is one of these. See hawser/core/conflicts/ancestry.py.
CREATE TABLE replaced_rows (
  key bytea NOT NULL,
  seq bigint NOT NULL,
  audience bigint NOT NULL,
  origin text NOT NULL,
  -- The positions that the write changed, and the row, as MessagePack. The row may be encrypted, and an insert has none.
  changed bytea NOT NULL,
  body bytea
);
CREATE INDEX ON replaced_rows (key, seq);
CREATE INDEX ON replaced_rows (audience, seq);

ALTER TABLE conflicts
  -- On a two-way rule, the shore's last write to the row that the evidence has.
  ADD shore_seq bigint,
  -- The shore's row has yet to be read, or read again.
  ADD unread boolean NOT NULL DEFAULT false,
  -- The identity of the shore's row, if it has another key than the ship's.
  ADD rival bytea,
  ADD rival_key_hash bytea,
  -- Each end has inserted a record of its own.
  ADD two_records boolean NOT NULL DEFAULT false,
  -- The ship's last seq in the evidence. Once it is closed, a change up to this one was made before the verdict.
  ADD ship_seq bigint,
  -- As `backlog_seq`, by rule, for the rules whose tables a foreign key ties to this one's.
  ADD related_backlogs jsonb;
CREATE INDEX ON conflicts (node, ship_seq) WHERE two_records;
CREATE INDEX ON conflicts (rival) WHERE closed_at IS NULL AND rival IS NOT NULL;

-- The undecided conflicts whose row the shore has written since their evidence was read.
CREATE VIEW outdated_conflicts AS
SELECT c.id, w.key FROM conflicts c JOIN own_writes w ON w.key = coalesce(c.rival, c.identity)
WHERE c.closed_at IS NULL AND c.state IN ('DETECTED', 'AWAITING_MANUAL') AND w.seq > c.shore_seq AND w.origin <> c.node
  AND EXISTS (SELECT FROM members m WHERE (m.node, m.audience) = (c.node, w.audience));
