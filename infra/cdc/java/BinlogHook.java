package hawser.capture;

import com.github.shyiko.mysql.binlog.BinaryLogClient;
import io.debezium.DebeziumException;
import io.debezium.bean.StandardBeanNames;
import io.debezium.config.CommonConnectorConfig;
import io.debezium.connector.binlog.BinlogConnectorConfig;
import io.debezium.connector.binlog.BinlogOffsetContext;
import io.debezium.connector.binlog.BinlogStreamingChangeEventSource;
import io.debezium.connector.binlog.jdbc.BinlogConnectorConnection;
import io.debezium.pipeline.ChangeEventSourceCoordinator;
import io.debezium.pipeline.EventDispatcher;
import io.debezium.pipeline.signal.actions.SignalAction;
import io.debezium.pipeline.signal.actions.SignalActionProvider;
import io.debezium.pipeline.spi.Offsets;
import io.debezium.pipeline.spi.Partition;
import io.debezium.relational.RelationalDatabaseSchema;
import io.debezium.relational.TableId;
import io.debezium.snapshot.mode.NoDataSnapshotter;
import io.debezium.spi.schema.DataCollectionId;
import java.sql.SQLException;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Locale;
import java.util.Map;

/**
 * A snapshot mode that takes no snapshot, and puts Hawser's binlog listener in front of Debezium's. Debezium has no hook
 * for that, so this class combines two extension points. As a provider of signal actions, it is given the coordinator. As
 * a snapshot mode, it is then called on the same thread just before the binlog is opened.
 */
public class BinlogHook extends NoDataSnapshotter implements SignalActionProvider {
    private record Task(
            EventDispatcher<?, ?> dispatcher, ChangeEventSourceCoordinator<?, ?> coordinator, BinlogConnectorConfig config) {}

    private static final ThreadLocal<Task> STARTING = new ThreadLocal<>();

    @Override
    public String name() {
        return "hawser";
    }

    @Override
    public <P extends Partition> Map<String, SignalAction<P>> createActions(
            EventDispatcher<P, ? extends DataCollectionId> dispatcher,
            ChangeEventSourceCoordinator<P, ?> coordinator,
            CommonConnectorConfig config) {
        STARTING.set(new Task(dispatcher, coordinator, (BinlogConnectorConfig) config));
        return Map.of();
    }

    /** Returns false, because the binlog's table maps describe every row. */
    @Override
    public boolean shouldSnapshotSchema(boolean offsetExists, boolean snapshotInProgress) {
        return false;
    }

    /** If MySQL no longer has the saved position, the capture starts as if it had none, and reports that. */
    @Override
    public boolean shouldSnapshotOnDataError() {
        return true;
    }

    @Override
    public boolean shouldStream() {
        Task task = STARTING.get();
        STARTING.remove();
        if (task != null) attach(task);
        return true;
    }

    private void attach(Task task) {
        var source = (BinlogStreamingChangeEventSource<?, ?>) task.coordinator().getStreamingSource().orElseThrow();
        BinlogOffsetContext<?> offset = source.getOffsetContext();
        boolean fresh = offset.getSource().binlogFilename().isEmpty();
        if (fresh) moveToEnd(offset);
        // Another server may divide a transaction into other events, so a part of one is never skipped by its count.
        offset.setInitialSkips(0, 0);
        Offsets<?, ?> offsets = beanRegistry.lookupByName(StandardBeanNames.OFFSETS, Offsets.class);
        var records = new OwnRecords(task.dispatcher(), offsets.getTheOnlyPartition(), offset);
        var schema = beanRegistry.lookupByName(StandardBeanNames.DATABASE_SCHEMA, RelationalDatabaseSchema.class);
        var tables = new TableMaps(schema, task.config(), records, this::columnNames);
        BinaryLogClient client = source.getBinaryLogClient();
        client.setEventDeserializer(new EventReader(task.config()));
        client.registerEventListener(new UnreadRows());
        var listener = new BinlogListener(
                task.config(), tables, records, fresh, task.coordinator().getErrorHandler(), () -> unlogged(task.config()));
        client.registerEventListener(listener);
        client.registerLifecycleListener(listener);
    }

    /** Returns Debezium's JDBC connection, which opens itself when it is used. */
    private BinlogConnectorConnection connection() {
        return beanRegistry.lookupByName(StandardBeanNames.JDBC_CONNECTION, BinlogConnectorConnection.class);
    }

    private List<String> columnNames(TableId table) {
        String sql = "SELECT column_name FROM information_schema.columns WHERE table_schema = ? AND table_name = ? ORDER BY ordinal_position";
        List<String> names = new ArrayList<>();
        try (var mysql = connection()) {
            mysql.prepareQuery(sql, query -> {
                query.setString(1, table.catalog());
                query.setString(2, table.table());
            }, rows -> {
                while (rows.next()) names.add(rows.getString(1));
            });
        } catch (SQLException error) {
            throw new DebeziumException(error);
        }
        return names;
    }

    /**
     * Returns the captured databases that binlog-do-db or binlog-ignore-db leaves out of the binlog. If binlog-do-db is
     * set, MySQL ignores binlog-ignore-db.
     */
    private List<String> unlogged(BinlogConnectorConfig config) {
        try (var mysql = connection()) {
            return mysql.queryAndMap(mysql.binaryLogStatusStatement(), status -> {
                if (!status.next()) throw new DebeziumException("MySQL keeps no binlog");
                List<String> only = names(status.getString(3)), ignored = names(status.getString(4));
                return names(config.getConfig().getString("database.include.list")).stream()
                        .filter(name -> only.isEmpty() ? ignored.contains(name) : !only.contains(name))
                        .toList();
            });
        } catch (SQLException error) {
            throw new DebeziumException(error);
        }
    }

    private static List<String> names(String list) {
        return Arrays.stream(list.split(",")).map(name -> name.strip().toLowerCase(Locale.ROOT)).filter(name -> !name.isEmpty()).toList();
    }

    private void moveToEnd(BinlogOffsetContext<?> offset) {
        try (var mysql = connection()) {
            mysql.query(mysql.binaryLogStatusStatement(), status -> {
                if (!status.next()) throw new DebeziumException("MySQL keeps no binlog");
                offset.setBinlogStartPoint(status.getString(1), status.getLong(2));
                offset.setCompletedGtidSet(status.getString(5));
            });
        } catch (SQLException error) {
            throw new DebeziumException(error);
        }
    }
}
