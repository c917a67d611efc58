# The rules of `hawser demo`. The office keeps the ships and their machines, and each ship gets only its own rows.
rules:
  - name: ship
    table: fleet.ship
    direction: down
    priority: high
    columns: [id, name]
    filter: {id: $node.ship_id}
  - name: machine
    table: fleet.machine
    direction: down
    priority: high
    columns: [id, ship_id, name]
    filter: {ship_id: $node.ship_id}
  - name: job
    table: fleet.job
    direction: both
    priority: high
    columns: [id, machine_id, title, status]
    follows: {column: machine_id, rule: machine}
    keys: interleaved
    conflict: {strategy: manual, merge: columns}
    initial_load: shore
  - name: job_note
    table: fleet.job_note
    direction: both
    priority: high
    columns: [id, job_id, body]
    follows: {column: job_id, rule: job}
    keys: interleaved
    conflict: manual
    initial_load: shore
  - name: spare
    table: fleet.spare
    direction: both
    priority: normal
    columns: [id, ship_id, name, quantity]
    filter: {ship_id: $node.ship_id}
    keys: interleaved
    conflict: {strategy: shore_wins, additive: [quantity]}
    initial_load: shore
  - name: engine_reading
    table: fleet.engine_reading
    direction: up
    priority: low
    columns: [id, ship_id, taken_at, rpm, fuel_kg_h, torque_knm]
    filter: {ship_id: $node.ship_id}
    keys: interleaved
    business_time: taken_at
