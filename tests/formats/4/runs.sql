BEGIN TRANSACTION;
CREATE TABLE polite_clock (id INTEGER PRIMARY KEY, last_written REAL NOT NULL);
CREATE TABLE polite_format (version INTEGER PRIMARY KEY);
INSERT INTO "polite_format" VALUES(2);
CREATE TABLE polite_keys (
    key TEXT PRIMARY KEY, state TEXT NOT NULL, expires REAL NOT NULL
) WITHOUT ROWID;
CREATE TABLE polite_records (
    name TEXT PRIMARY KEY, expires REAL NOT NULL, text TEXT NOT NULL
);
INSERT INTO "polite_records" VALUES('polite:run:00499660:22607b39ddc4',4102444800.0,'{"format":1,"spider":"tenders","started":1798778214.36,"written":1798778254.423,"seconds":40.1,"reason":null,"has_opened":true,"got_only_failures":false,"items":394,"waiting":2606,"keys":[{"key":"tenders.example","requests":394,"refusals":0,"errors":0,"failed":0,"given_up":false,"held_seconds":0.0,"slowed_seconds":0.0,"cause":null,"failure":null}],"minutes":{"tenders.example":[[29979636,55,0],[29979637,339,0]]},"has_all_minutes":true}');
INSERT INTO "polite_records" VALUES('polite:run:00499660:b106b3718abe',4102444800.0,'{"format":1,"spider":"gazette","started":1798778214.278,"written":1798778260.038,"seconds":45.8,"reason":"finished","has_opened":true,"got_only_failures":false,"items":150,"waiting":0,"keys":[{"key":"gazette.example","requests":152,"refusals":2,"errors":0,"failed":0,"given_up":false,"held_seconds":40.0,"slowed_seconds":45.2,"cause":"retry-after, status 429","failure":null}],"minutes":{"gazette.example":[[29979636,43,1],[29979637,109,1]]},"has_all_minutes":true}');
INSERT INTO "polite_records" VALUES('polite:run:00499660:059970b5fa36',4102444800.0,'{"format":1,"spider":"courts","started":1798778214.276,"written":1798778350.227,"seconds":136.0,"reason":"polite_gave_up","has_opened":true,"got_only_failures":false,"items":60,"waiting":0,"keys":[{"key":"courts.example","requests":221,"refusals":161,"errors":0,"failed":140,"given_up":false,"held_seconds":134.9,"slowed_seconds":135.0,"cause":"blocked, status 403","failure":"HTTP 403"}],"minutes":{"courts.example":[[29979636,79,19],[29979637,4,4],[29979638,1,1],[29979639,137,137]]},"has_all_minutes":true}');
CREATE INDEX polite_records_by_expiry ON polite_records (expires);
COMMIT;
