UPDATE facts SET body = json_set(body, '$.version', 5) WHERE name = 'Format';
