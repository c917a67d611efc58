-- A client's level says which rule features it can run: see hawser/core/rules/capabilities.py.
-- A node's level is null until its client has polled.
ALTER TABLE nodes ADD client_level integer;
UPDATE nodes SET client_level = 1 WHERE last_seen IS NOT NULL;

-- The client level that the assignment needs.
ALTER TABLE assignments ADD level integer NOT NULL DEFAULT 1;

-- The published versions that a node is not offered, because its client is too old.
CREATE TABLE withheld (
  node text NOT NULL REFERENCES nodes ON DELETE CASCADE,
  rule text NOT NULL,
  version integer NOT NULL,
  features jsonb NOT NULL,
  problems jsonb NOT NULL,
  PRIMARY KEY (rule, node)
);
CREATE INDEX ON withheld (node);

-- The published version of each rule on each node that it covers, with that version's state on the node.
CREATE VIEW rollouts AS
SELECT node, rule, version, state, problems, '[]'::jsonb AS features FROM assignments a
WHERE wanted AND NOT EXISTS (SELECT FROM withheld w WHERE (w.rule, w.node) = (a.rule, a.node))
UNION ALL
SELECT node, rule, version, CASE WHEN known THEN 'refused' ELSE 'waiting' END,
  CASE WHEN known THEN problems ELSE '[]' END, CASE WHEN known THEN features ELSE '[]' END
FROM withheld JOIN (SELECT id, client_level IS NOT NULL AS known FROM nodes) n ON n.id = node;

-- The assignments under which a node may still have commands to answer.
CREATE VIEW awaited_assignments AS
SELECT m.node, m.rule, m.assignment FROM members m JOIN audiences a ON a.id = m.audience
LEFT JOIN flows f ON (f.node, f.rule, f.direction) = (m.node, m.rule, 'down')
WHERE a.last_seq > coalesce(f.through, 0);
