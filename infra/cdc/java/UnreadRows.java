package hawser.capture;

import com.github.shyiko.mysql.binlog.BinaryLogClient;
import com.github.shyiko.mysql.binlog.event.DeleteRowsEventData;
import com.github.shyiko.mysql.binlog.event.Event;
import com.github.shyiko.mysql.binlog.event.EventType;
import com.github.shyiko.mysql.binlog.event.QueryEventData;
import com.github.shyiko.mysql.binlog.event.UpdateRowsEventData;
import com.github.shyiko.mysql.binlog.event.WriteRowsEventData;
import java.util.List;

/**
 * Drops the rows that Hawser writes between two savepoints, which MySQL logs in order with the rows. Reading the rows
 * back would cost more than writing them, and would fill Kafka.
 */
final class UnreadRows implements BinaryLogClient.EventListener {
    private EventType previous;
    private boolean unread;
    private int tables;

    @Override
    public void onEvent(Event event) {
        EventType type = event.getHeader().getEventType();
        if (event.getData() instanceof QueryEventData query) {
            unread = query.getSql().equals("SAVEPOINT `hawser_unread`");
        } else if (type == EventType.TABLE_MAP) {
            tables = previous == type ? tables + 1 : 1;
        } else if (unread && tables == 1) {
            // A statement with more than one table map has fired a trigger, so its rows are kept.
            if (event.getData() instanceof WriteRowsEventData inserts) inserts.setRows(List.of());
            if (event.getData() instanceof UpdateRowsEventData updates) updates.setRows(List.of());
            if (event.getData() instanceof DeleteRowsEventData deletes) deletes.setRows(List.of());
        }
        previous = type;
    }
}
