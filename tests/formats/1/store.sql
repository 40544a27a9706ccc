BEGIN TRANSACTION;
CREATE TABLE polite_format (version INTEGER PRIMARY KEY);
INSERT INTO "polite_format" VALUES(1);
CREATE TABLE polite_keys (
    key TEXT PRIMARY KEY, state TEXT NOT NULL, expires REAL NOT NULL
) WITHOUT ROWID;
INSERT INTO "polite_keys" VALUES('polite:key:held.test','{"format":1,"born":1598000000.0,"departed":1598000001.0,"spacing":{"seconds":2.0,"cause":"learned"},"lanes":[{"id":"w.1","worker":"w","departed":1598000001.0,"expires":1598000031.0}],"rests":[1598000002.0],"latency":0.25,"pace":{"seconds":2.0,"cause":"learned"},"turns":[{"worker":"v","expires":1598000003.0}],"hold":{"until":4102444800.0,"cause":"retry-after","status":429,"stated":9000.0},"health":{"answered":true,"failed_page":12,"incidents":2,"incident_at":1598000004.0,"lone_500_at":1598000005.0,"down_since":1598000006.0,"gave_up_at":1598000007.0},"quota":[{"remaining":3,"resets_at":1598000060.0,"stated_at":1598000001.0}],"learning":{"interval":2.0,"goal":1.9,"average":2.5,"memory":10.0,"patience":300.0,"setbacks":1,"excused":1,"accepted":40,"accepted_in_stage":4,"accepted_for":80.0,"refused_for":5.0,"status":429,"hold":5.5,"departed":1598000001.0},"exits":{"lockouts":[{"exit":"direct","since":1598000000.0,"until":4102444800.0,"strikes":2,"page":34}],"good":["a:1"],"pardoned":["b:2"]},"revision":7}',4.10244479999983787527e+09);
COMMIT;
PRAGMA user_version = 0;
