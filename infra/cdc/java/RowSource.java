package hawser.capture;

import com.github.shyiko.mysql.binlog.event.TableMapEventData;
import io.debezium.config.CommonConnectorConfig;
import io.debezium.connector.SourceInfoStructMaker;
import io.debezium.connector.binlog.BinlogSourceInfo;
import org.apache.kafka.connect.data.Schema;
import org.apache.kafka.connect.data.SchemaBuilder;
import org.apache.kafka.connect.data.Struct;

/**
 * Makes the field `source` of each row's record. The static fields describe the event that Debezium is about to handle;
 * only the thread that reads the binlog touches them.
 */
public class RowSource implements SourceInfoStructMaker<BinlogSourceInfo> {
    private static final Schema SCHEMA = SchemaBuilder.struct()
            .field("file", Schema.STRING_SCHEMA)
            .field("pos", Schema.INT64_SCHEMA)
            .field("row", Schema.INT32_SCHEMA)
            .field("index", Schema.INT64_SCHEMA)
            .field("statement", Schema.INT64_SCHEMA)
            .field("db", Schema.STRING_SCHEMA)
            .field("table", Schema.STRING_SCHEMA)
            .field("ts_ms", Schema.INT64_SCHEMA)
            .field("unchecked", Schema.BOOLEAN_SCHEMA)
            .field("partial", Schema.BOOLEAN_SCHEMA)
            .build();

    static TableMapEventData table;
    static long committedMs;
    /** Counts the captured rows and statements of a transaction. Unlike a position, it is the same on a replica. */
    static long firstIndex;
    /** The position of the first table map of the statement. A REPLACE logs a delete and an insert after one map. */
    static long statement;
    /** Whether the session had foreign_key_checks off. */
    static boolean unchecked;
    /** Whether the session's binlog_row_image left columns out. Those columns are null. */
    static boolean partial;

    @Override
    public void init(String connector, String version, CommonConnectorConfig config) {}

    @Override
    public Schema schema() {
        return SCHEMA;
    }

    @Override
    public Struct struct(BinlogSourceInfo source) {
        return new Struct(SCHEMA)
                .put("file", source.binlogFilename())
                .put("pos", source.binlogPosition())
                .put("row", source.getCurrentRowNumber())
                .put("index", firstIndex + source.getCurrentRowNumber())
                .put("statement", statement)
                .put("db", table.getDatabase())
                .put("table", table.getTable())
                .put("ts_ms", committedMs)
                .put("unchecked", unchecked)
                .put("partial", partial);
    }
}
